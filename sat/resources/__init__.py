"""From a model's name to the folder that holds it, downloading it if need be."""

from sat.resources.search import auto_create, locate
from sat.resources.urls import MODEL_URLS

__all__ = ["MODEL_URLS", "auto_create", "locate"]
