"""One module a page: it picks, asks `store`, and draws."""
