"""Groups requests that have no parent by the template that made them, and tells its fixed text from what varies."""
