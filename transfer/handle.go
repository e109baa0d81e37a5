package transfer

import (
	"crypto/rand"
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// A Handle names a region, and lets whoever holds it access that region through
// any connection to its engine. It is opaque, cannot be guessed, and has
// [HandleSize] bytes. Send it by any means, and keep it as secret as the region.
type Handle []byte

// HandleSize is the length of a [Handle].
const HandleSize = 32

// Size returns the size of the handle's region, or 0 if the handle is damaged.
func (h Handle) Size() int64 {
	parsed, err := parseHandle(h)
	if err != nil {
		return 0
	}
	return parsed.size()
}

var wire = binary.LittleEndian

// A token is the secret by which an engine knows a region.
type token [16]byte

// A handle's size and access only spare its holder a round trip: the owner checks each request itself.
//
//	0 version   1 access   2 zero   4 size   12 token   28 checksum
type handle [HandleSize]byte

const (
	handleVersion = 1
	checksumAt    = 28
)

func newHandle(size int, access Access) (h handle) {
	h[0], h[1] = handleVersion, byte(access&(RemoteRead|RemoteWrite))
	wire.PutUint64(h[4:], uint64(size))
	_, _ = rand.Read(h[12:checksumAt]) // never fails
	h.seal()
	return h
}

func (h *handle) seal()            { wire.PutUint32(h[checksumAt:], h.checksum()) }
func (h *handle) checksum() uint32 { return uint32(xxhash.Sum64(h[:checksumAt])) }
func (h *handle) access() Access   { return Access(h[1]) }
func (h *handle) size() int64      { return int64(wire.Uint64(h[4:])) }
func (h *handle) token() token     { return token(h[12:]) }

func parseHandle(b Handle) (h handle, err error) {
	if len(b) != HandleSize {
		return h, ErrDamagedHandle
	}
	h = handle(b)
	if h[0] != handleVersion || wire.Uint32(h[checksumAt:]) != h.checksum() || h.size() <= 0 || h.size() > MaxRegionSize {
		return h, ErrDamagedHandle
	}
	return h, nil
}
