"""Open arrays, files, slides and video frames as an `ImageSource`, and quantize their values."""
