"""Tables in; figures, widgets, HTML, text and traces out."""
