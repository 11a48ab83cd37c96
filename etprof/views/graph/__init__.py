"""The model as a graph, one level of its modules at a time.

`parts` nests the layers, `flow` says what joins them and where they run, `boxes` words and colours
them, `levels` places them with `layout`, and `drawing` and templates/graph.html draw a level.
"""
