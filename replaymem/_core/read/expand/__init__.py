"""The second stage of a read: from anchors to the steps that they stand for."""
