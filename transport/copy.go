package transport

import (
	"bytes"
	"io"
	"math"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/transport/internal/connect"
)

// sendfileChunk is the most that one call of sendfile moves. Between calls the
// counters catch up, and other writes get their turn.
const sendfileChunk = 256 << 10

// ReadFrom copies r to the connection until EOF. On a fast link, regular files
// and in-memory readers are read straight into the send ring. On tcp the kernel's
// sendfile and splice apply.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if source, ok := r.(*Conn); ok {
		return source.WriteTo(c)
	}
	limited, ok := r.(*io.LimitedReader)
	if !ok {
		limited = &io.LimitedReader{R: r, N: math.MaxInt64}
	}
	if isPrompt(r) {
		return c.readPrompt(limited)
	}
	var total int64
	for source := socketOf(limited.R); source != nil && limited.N > 0 && c.stream.IsPlain(); {
		n, err := c.spliceFrom(source, limited.N)
		if total, limited.N = total+n, limited.N-n; err != nil {
			return total, c.result("readfrom", err)
		}
		if n == 0 {
			break
		}
	}
	rest, err := copyThroughBuffer(c, r)
	return total + rest, err
}

// A netSocket is a stream socket of package net.
type netSocket interface {
	io.Reader
	syscall.Conn
}

// socketOf returns r if the kernel can splice from it, and otherwise nil.
func socketOf(r io.Reader) netSocket {
	switch r := r.(type) {
	case *net.TCPConn:
		return r
	case *net.UnixConn:
		if r.LocalAddr().Network() == "unix" {
			return r
		}
	case io.WriterTo: // a program's own wrapper, which may hold bytes of its own
	case interface {
		netSocket
		io.ReaderFrom
		MultipathTCP() (bool, error)
	}: // a *net.TCPConn, as its own WriteTo disguises it
		return r
	}
	return nil
}

// spliceFrom waits for bytes on a socket, and splices those that have come to a
// plain connection. Moving no more than that keeps the counters current. It
// returns 0 at the source's end, which a read will then find.
func (c *Conn) spliceFrom(source netSocket, limit int64) (int64, error) {
	n, err := connect.AwaitBytes(source)
	if n == 0 || err != nil {
		return 0, err
	}
	n, _, err = c.stream.WriteDirect(func() (int64, error) {
		return c.conn.Socket.ReadFrom(&io.LimitedReader{R: source, N: min(n, limit)})
	})
	return n, err
}

// readPrompt is ReadFrom for a reader that never waits.
func (c *Conn) readPrompt(r *io.LimitedReader) (total int64, _ error) {
	left := func() int64 { return remaining(r) }
	for {
		before := r.N
		n, writeErr, readErr := c.sendPart(r, left)
		total += n
		switch {
		case writeErr != nil && before-r.N == n && left() == 0: // a peer that has it all may close at once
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

// sendPart sends the next part of a prompt reader: by sendfile if that is a file
// and the connection is on its socket.
func (c *Conn) sendPart(r *io.LimitedReader, left func() int64) (n int64, writeErr, readErr error) {
	file, isFile := r.R.(interface {
		io.ReadSeeker
		syscall.Conn
	})
	if isFile && c.conn.Socket != nil && Link(c.stream.Link()) == LinkTCP {
		if start, err := file.Seek(0, io.SeekCurrent); err == nil {
			var cutShort bool
			n, ok, err := c.stream.WriteDirect(func() (n int64, err error) {
				n, err = c.conn.Socket.ReadFrom(&io.LimitedReader{R: file, N: min(r.N, sendfileChunk)})
				cutShort = err != nil
				return n, err
			})
			switch r.N -= n; {
			case cutShort: // where sendfile does not apply, package net may have read more than it wrote
				_, readErr = file.Seek(start+n, io.SeekStart)
				return n, err, readErr
			case ok && err == nil && n == 0:
				return 0, nil, io.EOF
			case ok:
				return n, err, nil
			}
		}
	}
	sent, writeErr, readErr := c.stream.Fill(r, left)
	return int64(sent), writeErr, readErr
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

// WriteTo copies the connection to w until EOF. On a fast link, files, sockets
// and other connections are written straight from the receive ring. Between plain
// TCP connections the kernel's splice applies.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if !onlyCopies(w) {
		return copyThroughBuffer(w, c)
	}
	for total := int64(0); ; {
		spliced, err := c.spliceTo(w)
		if total += spliced; err != nil {
			return total, c.result("writeto", err)
		}
		if spliced > 0 {
			continue
		}
		n, readErr, writeErr := c.stream.Drain(w)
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

// spliceTo moves the next bytes of a plain connection to w inside the kernel. It
// returns 0 if that does not apply, and at the end.
func (c *Conn) spliceTo(w io.Writer) (n int64, err error) {
	if !c.stream.IsPlain() {
		return 0, nil
	}
	switch w := w.(type) {
	case *Conn:
		if w.stream.IsPlain() {
			n, _, err = c.stream.ReadPlain(func(source *net.TCPConn) (int64, error) { return w.spliceFrom(source, math.MaxInt64) })
			runtime.KeepAlive(w)
		}
	case *net.TCPConn:
		n, _, err = c.stream.ReadPlain(func(source *net.TCPConn) (int64, error) {
			n, err := connect.AwaitBytes(source)
			if n == 0 || err != nil {
				return 0, err
			}
			return w.ReadFrom(&io.LimitedReader{R: source, N: n})
		})
	}
	return n, err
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
