"""From files, folders and Hub data sets to examples. `data.source` is the way in."""
