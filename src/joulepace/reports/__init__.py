"""Turns stored state and saved results into one HTML page of tables and plots.

`inputs` reads the files, in the shapes that `formats` gives. `sections` chooses a module to
describe each, `page` renders their blocks as HTML, and `writer` writes the file. Only `sections`
and the modules that it calls need matplotlib.
"""
