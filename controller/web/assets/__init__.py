"""The files of the page. It is a package, so that they are installed with the code."""
