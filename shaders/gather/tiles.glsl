// What sort.comp writes. Tile t is up to TILE_TOKENS slots of one expert; the tiles past the last have a count of 0.
layout(binding = 6) restrict readonly buffer Tiles { uvec2 tiles[]; };  // expert, count
layout(binding = 7) restrict readonly buffer SortedSlots { uint sorted_slots[]; };  // TILE_TOKENS places a tile
