"""From files to micro-batches: reading, tokenizing, ordering and cutting."""
