"""What follows training: generating, evaluating, exporting and publishing. Each begins with `loading.using`."""
