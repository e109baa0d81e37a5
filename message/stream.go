package message

import (
	"bufio"
	"io"
	"net"

	"github.com/ringlane/ringlane/transport"
)

// A stream lends its buffers as [transport.Conn] does.
type stream interface {
	io.ReadWriter
	Reserve(n int) ([]byte, error)
	Commit(n int) error
	Peek(n int) ([]byte, error)
	Discard(n int) (int, error)
	Buffered() int
	MaxLoan() int
}

func streamOf(conn net.Conn) stream {
	if c, ok := conn.(*transport.Conn); ok {
		return c
	}
	return &bufferedStream{Reader: bufio.NewReaderSize(conn, bufferedLoan), Writer: conn, out: make([]byte, bufferedLoan)}
}

const bufferedLoan = 32 << 10

// A bufferedStream gives loans to a connection that has none.
type bufferedStream struct {
	*bufio.Reader
	io.Writer
	out []byte
}

func (s *bufferedStream) MaxLoan() int { return bufferedLoan }

func (s *bufferedStream) Reserve(n int) ([]byte, error) { return s.out[:n], nil }

func (s *bufferedStream) Commit(n int) (err error) {
	if n > 0 {
		_, err = s.Write(s.out[:n])
	}
	return err
}
