//go:build linux

package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/cespare/xxhash/v2"
)

// headerSize is the room that a datagram or a message needs for its sequence number or its hash.
const headerSize = 8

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

// seal puts the hash of a message's rest at its start. Timed messages have 0 there, and are not hashed.
func seal(message []byte) []byte {
	binary.LittleEndian.PutUint64(message, xxhash.Sum64(message[8:]))
	return message
}

func checkSeal(message []byte, size int) error {
	if len(message) != size {
		return fmt.Errorf("a message of %d bytes arrived as %d", size, len(message))
	}
	if sum := binary.LittleEndian.Uint64(message); sum != 0 && sum != xxhash.Sum64(message[8:]) {
		return errCorrupt
	}
	return nil
}
