"""Times a compiled model beside its peers, which are other engines that run the same model."""
