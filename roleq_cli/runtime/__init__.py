"""Running packed models. Nothing here knows how their codes were chosen."""
