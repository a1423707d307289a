"""Every use of torch's private names, so that a new torch release can break only this folder."""
