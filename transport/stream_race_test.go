//go:build linux && race

package transport_test

import (
	"bytes"
	"net"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// One goroutine makes a note and sends a byte, and another reads the echo and then the note.
// Nothing else orders the two, so the race detector fails this test unless the connection does.
func TestStreamOrdersRequestBeforeReply(t *testing.T) {
	const rounds = 10
	read := func(c *transport.Conn) error { return st.ReadError(c) }
	write := func(c *transport.Conn) error {
		_, err := c.Write([]byte{0})
		return err
	}
	ways := map[string]struct{ send, receive func(*transport.Conn) error }{
		"Write and Read": {write, read},
		"WriteBuffers": {func(c *transport.Conn) error {
			_, err := c.WriteBuffers(&net.Buffers{{0}})
			return err
		}, read},
		"ReadFrom": {func(c *transport.Conn) error {
			_, err := c.ReadFrom(bytes.NewReader([]byte{0}))
			return err
		}, read},
		"Commit": {func(c *transport.Conn) error {
			err := c.Commit(1)
			if err == nil {
				_, err = c.Reserve(1) // before the next note
			}
			return err
		}, read},
		"Peek": {write, func(c *transport.Conn) error {
			_, err := c.Peek(1)
			return err
		}},
		"Discard": {write, func(c *transport.Conn) error {
			_, err := c.Discard(1)
			return err
		}},
	}
	p := shmLink.StartPeer(t)
	for name, way := range ways {
		t.Run(name, func(t *testing.T) {
			c := st.Ours(p.Open(t, st.Echo))
			_, err := c.Reserve(1)
			st.Must(t, err)
			notes, turn := make([]int, rounds), make(chan struct{}, 1)
			sending := st.Go(func() (err error) {
				for i := 0; i < rounds && err == nil; i++ {
					notes[i] = i
					err = way.send(c)
					<-turn
				}
				return err
			})
			for i := range rounds {
				st.Eventually(t, "the echo", func() bool { return c.Buffered() > 0 }) // a wake-up would order the two
				st.Must(t, way.receive(c))
				st.Equal(t, "the note", notes[i], i)
				if name == "Peek" {
					st.Must(t, read(c))
				}
				turn <- struct{}{}
			}
			st.Must(t, sending.Wait(t))
		})
	}
}
