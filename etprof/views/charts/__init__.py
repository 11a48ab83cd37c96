"""What each chart shows, as plain shapes. `plots` draws them with matplotlib, and the templates as HTML and SVG."""
