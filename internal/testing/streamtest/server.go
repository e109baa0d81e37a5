//go:build linux

package streamtest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// A Script is what a peer does with one connection. It closes the connection afterwards.
type Script string

// The scripts. Those that send use the seed and size of their [Request].
const (
	Echo  Script = "echo"  // send back all that arrives
	Hold  Script = "hold"  // neither read nor write
	Abort Script = "abort" // set a linger of 0, send one byte, and hold
	Send  Script = "send"  // send the pattern
	Sink  Script = "sink"  // read to the end, then print the digest; for a peer process only
	Reply Script = "reply" // read to the end, then send the digest and the pattern
	Swap  Script = "swap"  // send the pattern while reading to the end, then send the digest
)

// A Request is the first line of a connection to a peer.
type Request struct {
	Script     Script
	Seed, Size int
}

// A greeting is the answer: the connection as the peer sees it.
type greeting struct{ Link, Local, Remote string }

// readLine takes no byte beyond the line, so that the connection needs no wrapper afterwards.
func readLine(r io.Reader) (string, error) {
	var line strings.Builder
	for b := make([]byte, 1); ; line.WriteByte(b[0]) {
		if _, err := io.ReadFull(r, b); err != nil || b[0] == '\n' {
			return line.String(), err
		}
	}
}

func readJSON[T any](r io.Reader) (v T, err error) {
	line, err := readLine(r)
	if err == nil {
		err = json.Unmarshal([]byte(line), &v)
	}
	return v, err
}

// serve runs scripts for a listener's connections until stop, which closes them all.
func serve(ln net.Listener) (stop func()) {
	var running sync.WaitGroup
	stopping := make(chan struct{})
	running.Go(func() {
		for {
			c, err := ln.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil { // out of descriptors, in the tests of limits
				time.Sleep(time.Millisecond)
				continue
			}
			finished := make(chan struct{})
			running.Go(func() {
				select {
				case <-stopping:
				case <-finished:
				}
				_ = c.Close()
			})
			running.Go(func() {
				if perform(c) != Hold {
					close(finished)
				}
			})
		}
	})
	return func() {
		_ = ln.Close()
		close(stopping)
		running.Wait()
	}
}

// perform ignores errors, since many cases cause them; the other end judges the outcome.
func perform(c net.Conn) Script {
	r, err := readJSON[Request](c)
	if err != nil {
		return ""
	}
	_ = json.NewEncoder(c).Encode(greeting{LinkOf(c), c.LocalAddr().String(), c.RemoteAddr().String()})
	sendPattern := func() error {
		_, err := CopyPattern(c, r.Seed, r.Size, 128<<10)
		return err
	}
	switch r.Script {
	case Echo:
		_, _ = io.Copy(c, c)
	case Abort:
		_ = c.(Conn).SetLinger(0)
		_, _ = c.Write([]byte{0})
		return Hold
	case Send:
		_ = sendPattern()
	case Sink:
		fmt.Println(digest(c))
	case Reply:
		fmt.Fprintln(c, digest(c))
		_ = sendPattern()
	case Swap:
		sending := Go(sendPattern)
		received := digest(c)
		if <-sending == nil {
			fmt.Fprintln(c, received)
		}
	}
	return r.Script
}

// peerRole serves the link in args[0] at args[1] until its input ends, and then checks for leaks.
var peerRole = proctest.Register("streamtest-peer", func(args []string) error {
	l, err := readJSON[Link](strings.NewReader(args[0] + "\n"))
	if err != nil {
		return err
	}
	before, err := leaktest.Take()
	if err != nil {
		return err
	}
	ln, err := l.listen(args[1])
	if err != nil {
		return err
	}
	stop := serve(ln)
	fmt.Println(ln.Addr())
	_, _ = io.Copy(io.Discard, os.Stdin)
	stop()
	return before.Settle(leaktest.Patience, splicePipes)
})

// lastWordsRole asks the peer at args[1] to sink, and waits for a line of input. Then it writes,
// closes and exits at once.
var lastWordsRole = proctest.Register("streamtest-last-words", func(args []string) error {
	l, err := readJSON[Link](strings.NewReader(args[0] + "\n"))
	if err != nil {
		return err
	}
	c, err := l.Connect(args[1])
	if err != nil {
		return err
	}
	if _, err := request(c, Request{Script: Sink}); err != nil {
		return err
	}
	fmt.Println("connected")
	if _, err := readLine(os.Stdin); err != nil {
		return err
	}
	if _, err := CopyPattern(c, 1, lastWords, 1000); err != nil {
		return err
	}
	return c.Close()
})
