"""HTML reports. Only `writer` and the modules that it calls need matplotlib."""
