package transfer

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
)

// Each side opens with a hello. Later releases may lengthen it; what a reader does not know, it ignores.
//
//	0 magic   4 version   6 length of the hello   8 nonce
const (
	magic        = "RLtr"
	version      = 1
	helloPrefix  = 8
	helloSize    = 16
	maxHelloSize = 1024
)

// greet exchanges hellos. After an error, conn is closed.
func greet(conn net.Conn) error {
	nonce := rand.Uint64()
	ours := wire.AppendUint64(wire.AppendUint16(wire.AppendUint16([]byte(magic), version), helloSize), nonce)
	written := make(chan error, 1)
	go func() { // a connection may have no buffer at all
		_, err := conn.Write(ours)
		written <- err
	}()
	err := readHello(conn, nonce)
	if err == nil {
		err = <-written
	}
	if err == io.EOF || err == io.ErrUnexpectedEOF {
		err = fmt.Errorf("the peer closed before its hello: %w (call Engine.Open on both ends)", io.ErrUnexpectedEOF)
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

func readHello(r io.Reader, ourNonce uint64) error {
	b := make([]byte, maxHelloSize)
	if _, err := io.ReadFull(r, b[:helloPrefix]); err != nil {
		return err
	}
	n := int(wire.Uint16(b[6:]))
	switch theirs := wire.Uint16(b[4:]); {
	case string(b[:len(magic)]) != magic:
		return fmt.Errorf("the peer sent %q in place of a hello: %w (call Engine.Open on both ends)", b[:helloPrefix], syscall.EPROTO)
	case theirs != version:
		return fmt.Errorf("the peer speaks version %d and this program %d: %w (upgrade the older one)", theirs, version, syscall.EPROTONOSUPPORT)
	case n < helloSize || n > maxHelloSize:
		return violation("a hello of %d bytes", n)
	}
	if _, err := io.ReadFull(r, b[helloPrefix:n]); err != nil {
		return err
	}
	if wire.Uint64(b[helloPrefix:]) == ourNonce {
		return fmt.Errorf("the peer echoed our hello: %w (call Engine.Open on both ends)", syscall.EPROTO)
	}
	return nil
}

// Frames follow. Each is a header, and then length bytes unless it is a kindRead.
//
//	0 kind   1 code   2 zero   4 length   8 number   16 token
type header struct {
	kind   kind
	code   uint8
	length uint32
	number uint64
	token  token
}

const headerSize = 32

type kind uint8

// The owner carries out requests in order, and answers each with a kindReply, in order.
const (
	// kindRead requests length bytes at the offset in number.
	kindRead kind = 1 + iota
	// kindWrite requests that its body be stored at the offset in number.
	kindWrite
	// kindAttach requests a region's file or keys. The handle's size is in number,
	// and its access, perhaps with wantFile, in code. The reply is a grant.
	kindAttach
	// kindAsk requests an invitation to side channels.
	kindAsk
	// kindFence requests that the rail in number be destroyed.
	kindFence
	// kindReply has a status in code.
	kindReply
	// kindRevoke says that an attached region has been closed.
	kindRevoke
	// kindNotice has a notice as its body.
	kindNotice
	// kindNoticed acknowledges as many notices as number says.
	kindNoticed
	// kindOptional and above are skipped by a reader that does not know them.
	kindOptional kind = 0x80

	wantFile = 0x80
	// moreFollows is the code of a read or write whose batch goes on in the next frame.
	moreFollows = 1
)

const (
	// maxPiece is the most that one request reads or writes.
	maxPiece = 1 << 20
	// maxBody bounds the body of every frame that is not data.
	maxBody = 4096
	// maxRequests is the most requests, and the most notices, that may await their answers.
	maxRequests = 1024
)

// The codes of a reply.
const (
	statusOK uint8 = iota
	statusStale
	statusDamaged
	statusAccess
	statusRange
	statusDeclined // the body says why
)

func statusError(status uint8, body []byte) error {
	switch status {
	case statusOK:
		return nil
	case statusStale:
		return ErrStaleHandle
	case statusDamaged:
		return ErrDamagedHandle
	case statusAccess:
		return fmt.Errorf("%w by the region's owner", ErrAccess)
	case statusRange:
		return fmt.Errorf("%w of the remote region", ErrOutOfRange)
	}
	return peerSays(body)
}

func peerSays(reason []byte) error { return fmt.Errorf("the peer says %.300q", reason) }

func reasonOf(err error) []byte {
	text := err.Error()
	return []byte(text[:min(len(text), maxBody/2)])
}

func (h *header) append(b []byte) []byte {
	b = wire.AppendUint32(append(b, byte(h.kind), h.code, 0, 0), h.length)
	return append(wire.AppendUint64(b, h.number), h.token[:]...)
}

func parseHeader(b []byte) header {
	return header{kind(b[0]), b[1], wire.Uint32(b[4:]), wire.Uint64(b[8:]), token(b[16:])}
}

func violation(format string, args ...any) error {
	return fmt.Errorf("the peer sent %s (it is faulty or hostile): %w", fmt.Sprintf(format, args...), syscall.EPROTO)
}
