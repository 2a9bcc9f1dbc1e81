"""How a cohort's updates become one: the mean, or a rule that withstands some false ones."""
