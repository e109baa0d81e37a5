package transport

import (
	"bytes"
	"io"
	"math"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/ringlane/ringlane/transport/internal/tcp"
)

// A ringCarrier can hand its rings straight to a reader or a writer.
type ringCarrier interface {
	Fill(r io.Reader, left func() int64) (n int, writeErr, readErr error)
	Drain(io.Writer) (n int, readErr, writeErr error)
}

// ReadFrom copies r to the connection until EOF. Regular files and in-memory
// readers are read straight into the send ring; on the tcp link the kernel's
// sendfile and splice apply.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if source, ok := r.(*Conn); ok {
		return source.WriteTo(c)
	}
	if socket, ok := c.carrier.(*tcp.Conn); ok {
		n, err := socket.ReadFrom(r)
		return n, c.result("readfrom", err)
	}
	ring, ok := c.carrier.(ringCarrier)
	if !ok || !isPrompt(r) {
		return copyThroughBuffer(c, r)
	}
	left := func() int64 { return remaining(r) }
	for total := int64(0); ; {
		n, writeErr, readErr := ring.Fill(r, left)
		total += int64(n)
		switch {
		case writeErr != nil && left() == 0: // a peer that has it all may close at once
			return total, nil
		case writeErr != nil:
			return total, c.result("readfrom", writeErr)
		case readErr == io.EOF:
			return total, nil
		case readErr != nil:
			return total, c.result("readfrom", readErr)
		}
	}
}

// isPrompt reports whether r never waits for another party. One that did would
// hold up every other write, and Close, while it had the ring.
func isPrompt(r io.Reader) bool {
	switch r := r.(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return true
	case *io.LimitedReader:
		return isPrompt(r.R)
	case interface {
		Stat() (os.FileInfo, error)
		Fd() uintptr
	}: // an *os.File, also as its own WriteTo disguises it
		info, err := r.Stat()
		return err == nil && info.Mode().IsRegular() && info.Size() > 0 // files in /proc are empty, and may wait
	}
	return false
}

// remaining returns how many bytes a prompt reader has left, without reading
// it, or the most there can be if that is unknown.
func remaining(r io.Reader) int64 {
	switch r := r.(type) {
	case interface{ Len() int }:
		return int64(r.Len())
	case *io.LimitedReader:
		return min(max(r.N, 0), remaining(r.R))
	case interface {
		Stat() (os.FileInfo, error)
		io.Seeker
	}:
		offset, seekErr := r.Seek(0, io.SeekCurrent)
		info, statErr := r.Stat()
		if seekErr == nil && statErr == nil && offset <= info.Size() {
			return info.Size() - offset
		}
	}
	return math.MaxInt64
}

// WriteTo copies the connection to w until EOF. Files, sockets and other
// connections are written straight from the receive ring.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if socket, ok := c.carrier.(*tcp.Conn); ok {
		n, err := writeSocketTo(socket, w)
		return n, c.result("writeto", err)
	}
	ring, ok := c.carrier.(ringCarrier)
	if !ok || !onlyCopies(w) {
		return copyThroughBuffer(w, c)
	}
	for total := int64(0); ; {
		n, readErr, writeErr := ring.Drain(w)
		total += int64(n)
		switch {
		case readErr == io.EOF:
			return total, nil
		case readErr != nil:
			return total, c.result("writeto", readErr)
		case writeErr != nil:
			return total, c.result("writeto", writeErr)
		}
	}
}

func writeSocketTo(socket *tcp.Conn, w io.Writer) (int64, error) {
	target, ok := w.(*Conn)
	if !ok {
		return socket.WriteTo(w)
	}
	if other, ok := target.carrier.(*tcp.Conn); ok {
		n, err := socket.Splice(other)
		return n, target.result("readfrom", err)
	}
	return socket.WriteTo(struct{ io.Writer }{target})
}

// onlyCopies reports whether w looks at each byte once and keeps no reference.
// Any other writer gets a copy, because the peer can alter bytes in the ring.
func onlyCopies(w io.Writer) bool {
	switch w.(type) {
	case *Conn, *os.File, *net.TCPConn, *net.UnixConn, *bytes.Buffer:
		return true
	}
	return w == io.Discard
}

var copyBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

func copyThroughBuffer(w io.Writer, r io.Reader) (int64, error) {
	buffer, _ := copyBuffers.Get().(*[64 << 10]byte)
	defer copyBuffers.Put(buffer)
	// The wrappers hide ReadFrom and WriteTo, which would lead back here.
	return io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, buffer[:])
}
