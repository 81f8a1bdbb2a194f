"""Data augmentation of training images and their graphs."""
