"""What trains beside a frozen base: adapters, where they go, and single rows of the tables."""
