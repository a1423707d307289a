"""What to install and why a package fails. Nothing here imports torch."""
