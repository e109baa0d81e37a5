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
//	12 largest message accepted   16 nonce   24 the link's token
const (
	magic        = "RLms"
	version      = 1
	helloPrefix  = 8
	helloSize    = 32
	maxHelloSize = 1024
)

type features uint32

const (
	featureChecksum features = 1 << iota // in force if either side sets it
	featureShared                        // these two, if both do and the tokens match
	featureRemote
)

type hello struct {
	features     features
	maxSize      uint32
	nonce, token uint64
}

func (h hello) encode() []byte {
	b := wire.AppendUint16([]byte(magic), version)
	b = wire.AppendUint16(b, helloSize)
	b = wire.AppendUint32(b, uint32(h.features))
	b = wire.AppendUint32(b, h.maxSize)
	b = wire.AppendUint64(b, h.nonce)
	return wire.AppendUint64(b, h.token)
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
	return hello{features(wire.Uint32(b[8:])), wire.Uint32(b[12:]), wire.Uint64(b[16:]), wire.Uint64(b[24:])}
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
	// kindShared names a message in a shared buffer: 0 size, 4 slot.
	kindShared kind = 2
	// kindRemote names a piece in the sender's memory: 0 size, 4 key, 8 address.
	kindRemote kind = 3
	// kindOptional and above are skipped by a reader that does not know them.
	kindOptional kind = 0x80

	sharedBody = 8
	remoteBody = 16
	// maxControlBody bounds the body of every kind but kindBytes.
	maxControlBody = 4096
)

const (
	flagMore = 1 << iota // another piece of the message follows
	flagNew              // the slot's file has just been sent
)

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
