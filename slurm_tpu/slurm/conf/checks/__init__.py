"""What `render` and `check` find wrong with a site's configuration."""
