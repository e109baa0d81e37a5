package message

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// A script is a connection that plays back what a peer sent.
type script struct {
	net.Conn
	sent *bytes.Reader
}

func (s script) Read(p []byte) (int, error) { return s.sent.Read(p) }
func (script) Write(p []byte) (int, error)  { return len(p), nil }
func (script) Close() error                 { return nil }
func (script) LocalAddr() net.Addr          { return &net.TCPAddr{} }
func (script) RemoteAddr() net.Addr         { return &net.TCPAddr{} }

const fuzzLimit = 200_000

// play opens a connection to a script. If pooled is set, it has a pool already.
func play(t *testing.T, sent []byte, pooled bool) (*Conn, error) {
	c, err := Open(t.Context(), script{sent: bytes.NewReader(sent)}, Config{MaxSize: fuzzLimit})
	if pooled && err == nil {
		c.in.inlet = &inlet{layout: layout{capacity: 100}, cancel: func() {}, bytes: make([]byte, 100*maxSlots), count: new(atomic.Uint64)}
	}
	return c, err
}

func FuzzPeer(f *testing.F) {
	plain := hello{features: featurePools}.encode()
	for _, frames := range [][]byte{
		slices.Concat(frame(kindBytes, 0, 1, 2), frame(kindBytes, 0), frame(kindOptional, 0, 9)),
		slices.Concat(frame(kindInvite, 0, 1<<16, 1), frame(kindBytes, flagMore, 1), frame(kindBytes, 0, 2), frame(kindPooled, 0, 1, 0)),
		slices.Concat(frame(kindPooled, 0, 100, 3), frame(kindBytes, 0), frame(kindPooled, 0, 101, 0)),
		announce(kindBytes, 0, 1<<32-1),
	} {
		f.Add(slices.Concat(plain, frames), false)
		f.Add(slices.Concat(plain, frames), true)
		f.Add(slices.Concat(hello{features: featureChecksum}.encode(), frames), false)
	}
	known := []error{io.EOF, io.ErrUnexpectedEOF, ErrChecksum, syscall.EPROTO, syscall.EPROTONOSUPPORT, syscall.EMSGSIZE}
	f.Fuzz(func(t *testing.T, sent []byte, pooled bool) {
		// Singly or in batches, the outcome is the same.
		var sizes [2][]int
		var errs [2]error
		for i, batch := range [][]Message{make([]Message, 1), make([]Message, 5)} {
			c, err := play(t, sent, pooled)
			for err == nil {
				var n int
				n, err = c.ReceiveBatch(batch)
				for _, m := range batch[:n] {
					sizes[i] = append(sizes[i], m.Len())
				}
			}
			if errs[i] = err; c != nil {
				if held := cap(c.in.assembly.bytes); held > fuzzLimit {
					t.Errorf("holds %d bytes", held)
				}
				st.Must(t, c.Close())
			}
		}
		if !slices.Equal(sizes[0], sizes[1]) || errs[0].Error() != errs[1].Error() {
			t.Errorf("singly %v and %v; in batches %v and %v", sizes[0], errs[0], sizes[1], errs[1])
		}
		if slices.Max(append(sizes[0], 0)) > fuzzLimit || !slices.ContainsFunc(known, func(e error) bool { return errors.Is(errs[0], e) }) {
			t.Errorf("sizes %v, then %v", sizes[0], errs[0])
		}
	})
}

func TestLaterRelease(t *testing.T) {
	longer := append(hello{features: 1 << 20}.encode(), "more"...)
	wire.PutUint16(longer[6:], uint16(len(longer)))
	c, err := play(t, slices.Concat(longer, frame(kindOptional+5, 0, 1), frame(kindBytes, 0x80, 7), frame(kindOptional-1, 0)), false)
	st.Must(t, err)
	st.Must(t, expect(c, []byte{7, 0, 0, 0}))
	st.WantOpError(t, receiveError(c), "read", syscall.EPROTO)
	st.Must(t, c.Close())
}

func TestOpenArguments(t *testing.T) {
	_, noConn := Open(t.Context(), nil, Config{})
	_, negative := Open(t.Context(), script{}, Config{MaxSize: -1})
	_, tooLarge := Open(t.Context(), script{}, Config{MaxSize: MaxSize + 1})
	for _, err := range []error{noConn, negative, tooLarge} {
		st.WantAny(t, err, syscall.EINVAL)
	}
	x, y := net.Pipe()
	a, b := openBoth(t, x, y, Config{}, Config{})
	pass(t, a, b, 10)
	st.WantAny(t, a.CloseWrite(), errors.ErrUnsupported)
}
