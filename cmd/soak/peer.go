//go:build linux

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"time"
)

// peerEnv holds a peer's options.
const peerEnv = "RINGLANE_SOAK_PEER"

// A peer is another process of this program. It prints its address, and then how many lanes it
// has dropped since the last line. It ends when its standard input does.
type peer struct {
	cmd     *exec.Cmd
	address string
	killed  atomic.Bool
	ended   chan struct{}
}

// startPeer calls fail if the peer ends without being killed, and adds the lanes that it drops to a count.
func startPeer(o options, fail func(error), drops *atomic.Int64) (*peer, error) {
	self, selfErr := os.Executable()
	encoded, encodeErr := json.Marshal(o)
	p := &peer{cmd: exec.Command(self), ended: make(chan struct{})}
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), peerEnv+"="+string(encoded)), os.Stderr
	_, stdinErr := p.cmd.StdinPipe()
	stdout, stdoutErr := p.cmd.StdoutPipe()
	err := errors.Join(selfErr, encodeErr, stdinErr, stdoutErr)
	if err == nil {
		err = p.cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start a peer: %w", err)
	}
	_, err = fmt.Fscanln(stdout, &p.address)
	go func() {
		defer close(p.ended)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			dropped, _ := strconv.ParseInt(lines.Text(), 10, 64) // a kill may cut the last line short
			drops.Add(dropped)
		}
		if err := p.cmd.Wait(); !p.killed.Load() {
			fail(errors.Join(errors.New("a peer ended by itself"), err))
		}
	}()
	if err != nil {
		p.kill()
		return nil, fmt.Errorf("read a peer's address: %w", err)
	}
	return p, nil
}

func (p *peer) pid() int { return p.cmd.Process.Pid }

func (p *peer) kill() {
	p.killed.Store(true)
	_ = p.cmd.Process.Kill() // it may have ended already
	<-p.ended
}

// runIfPeer returns at once unless this process was started as a peer.
func runIfPeer() {
	encoded, ok := os.LookupEnv(peerEnv)
	if !ok {
		return
	}
	fail := func(err error) {
		fmt.Fprintln(os.Stderr, "soak: peer:", err)
		os.Exit(1)
	}
	var o options
	if err := json.Unmarshal([]byte(encoded), &o); err != nil {
		fail(err)
	}
	n, err := newNode(o, fail)
	if err != nil {
		fail(err)
	}
	fmt.Println(n.address())
	go n.drive(context.Background(), o.Parent, func() bool { return false })
	go func() {
		for range time.Tick(50 * time.Millisecond) {
			fmt.Println(n.drops.Swap(0))
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}
