"""Draws the model as a graph, one level of its module hierarchy at a time.

`parts` groups the layers by module. `flow` finds the data flow and each layer's partition. `boxes`
chooses each box's text and colour. `levels` positions the boxes, using `layout`. Finally, `drawing`
(matplotlib) or templates/graph.html (SVG) draws a level.
"""
