package message

import (
	"encoding/binary"
	"fmt"
	"syscall"
)

var wire = binary.LittleEndian

// Each side opens with a hello. Later releases may lengthen it and add feature
// bits; what a reader does not know, it ignores.
//
//	0 magic   4 version   6 length of the hello   8 features
//	12 largest message accepted   16 nonce   24 zero
const (
	magic        = "RLms"
	version      = 1
	helloPrefix  = 8
	helloSize    = 32
	maxHelloSize = 1024
)

type features uint32

const (
	// featureChecksum is in force if either side sets it.
	featureChecksum features = 1
	// featurePools says that kindInvite and kindPooled are understood. Bits 2 and
	// 4, and kinds 2 and 3, are the first release's way to move large messages.
	// It uses them only with a peer that sets those bits.
	featurePools features = 8
)

type hello struct {
	features features
	maxSize  uint32
	nonce    uint64
}

func (h hello) encode() []byte {
	b := wire.AppendUint16([]byte(magic), version)
	b = wire.AppendUint16(b, helloSize)
	b = wire.AppendUint32(b, uint32(h.features))
	b = wire.AppendUint32(b, h.maxSize)
	b = wire.AppendUint64(b, h.nonce)
	return wire.AppendUint64(b, 0)
}

// helloLength checks the prefix of a hello.
func helloLength(b []byte) (int, error) {
	if string(b[:len(magic)]) != magic {
		return 0, fmt.Errorf("the peer sent %q in place of a hello: %w (call message.Open on both ends)", b[:helloPrefix], syscall.EPROTO)
	}
	if theirs := wire.Uint16(b[4:]); theirs != version {
		return 0, fmt.Errorf("the peer speaks version %d and this program %d: %w (upgrade the older one)", theirs, version, syscall.EPROTONOSUPPORT)
	}
	n := int(wire.Uint16(b[6:]))
	if n < helloSize || n > maxHelloSize {
		return 0, violation("a hello of %d bytes", n)
	}
	return n, nil
}

func parseHello(b []byte) hello {
	return hello{features(wire.Uint32(b[8:])), wire.Uint32(b[12:]), wire.Uint64(b[16:])}
}

// Frames follow. Each is a header and a body.
//
//	0 length of the body   4 kind   5 flags   6 zero
//	8 if negotiated, the xxhash of the message that this frame ends
const (
	plainHeader   = 8
	checkedHeader = 16
)

type kind uint8

const (
	// kindBytes has a message, or a piece of one, as its body.
	kindBytes kind = 1
	// kindInvite replaces the buffer pool: 0 size of each buffer, 4 the invitation
	// to a side channel. It comes just before a large message.
	kindInvite kind = 4
	// kindPooled names a message in the pool: 0 size, 4 number of its buffer.
	kindPooled kind = 5
	// kindOptional and above are skipped by a reader that does not know them.
	kindOptional kind = 0x80

	invitePrefix = 4
	pooledBody   = 8
	// maxControlBody bounds the body of every kind but kindBytes.
	maxControlBody = 4096
)

// flagMore says that another piece of the message follows.
const flagMore = 1

type header struct {
	length uint32
	kind   kind
	flags  uint8
	sum    uint64
}

// put writes a header of len(b) bytes.
func (h header) put(b []byte) {
	wire.PutUint64(b, uint64(h.length)|uint64(h.kind)<<32|uint64(h.flags)<<40)
	if len(b) == checkedHeader {
		wire.PutUint64(b[plainHeader:], h.sum)
	}
}

// plainFrame returns the first word of the header of a whole message of n bytes.
func plainFrame(n int) uint64 { return uint64(n) | uint64(kindBytes)<<32 }

// parseHeader loads each field once, since the peer can change them at any time.
func parseHeader(b []byte) header {
	word := wire.Uint64(b)
	h := header{length: uint32(word), kind: kind(word >> 32), flags: uint8(word >> 40)}
	if len(b) == checkedHeader {
		h.sum = wire.Uint64(b[plainHeader:])
	}
	return h
}

func violation(format string, args ...any) error {
	return fmt.Errorf("the peer sent %s (it is faulty or hostile): %w", fmt.Sprintf(format, args...), syscall.EPROTO)
}
