package pubsub

import "testing"

func TestSizeClasses(t *testing.T) {
	capacities := map[int]int{}
	for size := range 1<<16 + 1 {
		class, capacity := sizeClass(size)
		again, _ := sizeClass(capacity)
		if known, ok := capacities[class]; ok && known != capacity || again != class || class >= len(pools) ||
			capacity < size || capacity > max(64, size+size/4) {
			t.Fatalf("size %d has class %d and capacity %d", size, class, capacity)
		}
		capacities[class] = capacity
	}
}
