"""From an image file to what a tower and a decoder take. Only `decoding` and `layouts` need Pillow."""
