"""Folders of images as samples."""
