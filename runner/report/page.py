from dataclasses import dataclass
@dataclass
class Section:
    benchmark: object
    profile: object
