"""The dashboard's pages, one module each. A page reads the selection, queries `store` and draws."""
