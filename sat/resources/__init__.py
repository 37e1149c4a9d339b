"""Finds the folder that holds a named model, and downloads the model if needed."""

from sat.resources.lookup import auto_create, locate
from sat.resources.urls import MODEL_URLS

__all__ = ["MODEL_URLS", "auto_create", "locate"]
