"""The checks behind `surecall check`."""
