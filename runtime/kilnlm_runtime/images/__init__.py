"""From an image file to what a tower and a decoder take."""
