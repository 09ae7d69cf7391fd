"""Re-exports `store.stats.groups`, whose source replaces this file in a bundle."""

from store.stats.groups import VIDEO_SUFFIXES, Groups, groups_of_names, one_per_group

__all__ = ["VIDEO_SUFFIXES", "Groups", "groups_of_names", "one_per_group"]
