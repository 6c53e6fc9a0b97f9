"""The version of the pictures, which is part of the key of every cached scene and feature.

Raise it with any change to the pixels, to what an encoder is given, or to the layout of a cached scene.
A test holds each of those to a golden file that is named after this number.
"""

PICTURE_VERSION = 2
