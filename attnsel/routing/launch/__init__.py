"""`attnsel run`: an unedited script or module, with all its attention routed."""
