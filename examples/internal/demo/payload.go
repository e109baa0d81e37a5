package demo

import "math/rand/v2"

// Large is the size of a payload that wraps around every default ring.
const Large = 1 << 20

// Payload returns n bytes that are the same in every process and never repeat.
func Payload(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}
