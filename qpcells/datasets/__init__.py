"""Labelled images: from projects, from our own exports, and from the layouts that users bring."""
