//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest/agent"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const idleLimit = 30 * time.Minute

// runAgent is the guests' side. Guest 2 serves guest 1, and guest 1 serves the host and its own
// tests, passing on what they ask of guest 2.
func runAgent() error {
	guest := os.Getenv("LAB_GUEST")
	if guest == "" {
		return errors.New("the agent runs only inside a guest")
	}
	peer, err := openPort(1)
	if err != nil {
		return err
	}
	if guest == "2" {
		return agent.Serve(peer, map[int]proctest.Launcher{2: proctest.Launch})
	}
	host, err := openPort(2)
	if err != nil {
		return err
	}
	tests, err := net.Listen("unix", agent.Socket)
	if err != nil {
		return err
	}
	guests := map[int]proctest.Launcher{1: proctest.Launch, 2: agent.NewClient(peer, peer).Launcher(2)}
	go func() {
		for {
			conn, err := tests.Accept()
			if err != nil {
				return
			}
			go func() {
				_ = agent.Serve(conn, guests)
				_ = conn.Close()
			}()
		}
	}()

	// The idle clock stops while a command from the host runs on either guest.
	busy := make(chan int)
	go func() {
		_ = agent.Serve(host, map[int]proctest.Launcher{1: counted(guests[1], busy), 2: counted(guests[2], busy)})
	}()
	for running := 0; ; {
		select {
		case change := <-busy:
			running += change
		case <-time.After(idleLimit):
			if running == 0 {
				return nil
			}
		}
	}
}

func counted(launch proctest.Launcher, busy chan<- int) proctest.Launcher {
	return func(c proctest.Cmd, stdout, stderr io.Writer) (proctest.Process, error) {
		p, err := launch(c, stdout, stderr)
		if err == nil {
			go func() {
				busy <- 1
				_ = p.Wait()
				busy <- -1
			}()
		}
		return p, err
	}
}

func openPort(number int) (*os.File, error) {
	paths, _ := filepath.Glob(fmt.Sprintf("/dev/vport*p%d", number))
	if len(paths) != 1 {
		return nil, fmt.Errorf("found %d devices for serial port %d", len(paths), number)
	}
	return os.OpenFile(paths[0], os.O_RDWR, 0)
}
