import subprocess
import sys


def test_importing_the_package_adds_one_finder_and_changes_nothing_else():
    code = """
import logging, os, signal, sys, threading, warnings
def state():
    settings = dict(os.environ), list(warnings.filters), list(sys.path), sys.getdlopenflags(), sys.excepthook
    return settings, list(logging.root.handlers), threading.active_count(), signal.getsignal(signal.SIGINT)
before, finders = state(), len(sys.meta_path)
import habitat_sdb
assert state() == before and len(sys.meta_path) == finders + 1
assert sys.meta_path[0].find_spec("habitat_sim") is None and sys.meta_path[0].find_spec("cv2") is None"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_habitats_colour_table_is_made_beside_opencv_5(tmp_path):
    # OpenCV 5 keeps a vector's shape, where OpenCV 4 made it a column.
    (tmp_path / "cv2.py").write_text("COLORMAP_JET = 2\napplyColorMap = own = lambda a, _: a[..., None].repeat(3, -1)")
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import habitat_sdb, habitat, cv2
from habitat.utils.visualizations.maps import TOP_DOWN_MAP_COLORS
assert TOP_DOWN_MAP_COLORS[255].tolist() == [245] * 3 and cv2.applyColorMap is cv2.own"""
    subprocess.run([sys.executable, "-c", code], check=True)
