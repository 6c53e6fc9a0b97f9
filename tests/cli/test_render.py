def test_a_black_render_suggests_that_faces_point_outward(tmp_path, cli):
    scene = tmp_path / "wall.obj"
    said = []
    for face in ("1 2 3", "3 2 1"):
        scene.write_text(f"v -1 1 -1\nv 1 1 -1\nv 0 1 1\nf {face}\n")
        out = cli("render", scene, "--at", 0, 0, 0, "--size", 8, "--out", tmp_path / "views.npy")[1]
        said.append("faces may point outward" in out)
    assert said == [False, True]
