//go:build linux

package main

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"

	"github.com/cespare/xxhash/v2"
)

// headerSize is the room that a datagram needs for its sequence number and flag.
const headerSize = 16

var errCorrupt = errors.New("the payload's hash differs from that of what was sent")

// fill writes pseudo-random bytes that depend only on the seed.
func fill(b []byte, seed uint64) []byte {
	source := rand.NewPCG(seed, seed)
	var word [8]byte
	for rest := b; len(rest) > 0; rest = rest[copy(rest, word[:]):] {
		binary.LittleEndian.PutUint64(word[:], source.Uint64())
	}
	return b
}

// payload is the message that every timed loop repeats.
func payload(size int) []byte { return fill(make([]byte, size), 0) }

func compare(sent, got []byte) error {
	if xxhash.Sum64(sent) != xxhash.Sum64(got) {
		return errCorrupt
	}
	return nil
}
