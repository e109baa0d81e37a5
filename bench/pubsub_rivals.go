//go:build linux

package main

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// The rivals' peers are C programs on each project's own client library. They are compiled when they
// are needed, so that bench itself needs neither cgo nor those libraries.
var (
	//go:embed peers/peer.c
	peerSource string
	//go:embed peers/iceoryx.c
	iceoryxSource string
	//go:embed peers/nats.c
	natsSource string
)

func (tr *troupe) compile(source, debianPackage string, flags ...string) ([]string, error) {
	if err := needProgram("cc", "gcc"); err != nil {
		return nil, err
	}
	program := filepath.Join(tr.dir, tr.Link)
	cmd := exec.CommandContext(tr.ctx, "cc", append([]string{"-O3", "-march=native", "-o", program, "-x", "c", "-"}, flags...)...)
	cmd.Stdin = strings.NewReader(source + peerSource)
	if out, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile the peer (apt-get install %s): %w: %.300q", debianPackage, err, out)
	}
	return []string{program}, nil
}

// startDaemon runs a rival's server with a configuration file, and returns the rest of the line of its
// output that contains ready. It outlives the trial's context, so that it is stopped after the peers.
func (tr *troupe) startDaemon(config, ready string, command ...string) (rest string, err error) {
	file := filepath.Join(tr.dir, "config")
	if err := os.WriteFile(file, []byte(config), 0o600); err != nil {
		return "", err
	}
	if tr.daemon, err = startPlayer(context.Background(), append(command, "-c", file)...); err != nil {
		return "", err
	}
	defer time.AfterFunc(patience, func() { _ = tr.daemon.cmd.Cancel() }).Stop()
	for {
		line, err := tr.daemon.line()
		if _, rest, found := strings.Cut(line, ready); found || err != nil {
			return rest, err
		}
	}
}

// iceoryxPubsub gives a subscriber the longest queue that iceoryx allows, or 64 MiB as we have.
func iceoryxPubsub(tr *troupe) (command []string, address string, err error) {
	if err := needProgram("iox-roudi", "iceoryx"); err != nil {
		return nil, "", err
	}
	flags := []string{"-liceoryx_binding_c"}
	includes, _ := filepath.Glob("/usr/include/iceoryx/v*")
	for _, dir := range includes {
		flags = append(flags, "-I"+dir)
	}
	if command, err = tr.compile(iceoryxSource, "libiceoryx-binding-c-dev", flags...); err != nil {
		return nil, "", err
	}
	queue := min(256, max(64<<20/tr.Size, 1))
	config := fmt.Sprintf("[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\nsize = %d\ncount = %d\n", (tr.Size+63)&^63, queue+tr.Conns+8)
	if _, err = tr.startDaemon(config, "ready for clients", "iox-roudi", "-k", "1"); err != nil {
		err = fmt.Errorf("%w (a host can run only one iox-roudi)", err)
	}
	return command, strconv.Itoa(queue), err
}

// natsPubsub lets the server queue much for a subscriber, so that it disconnects none as too slow.
func natsPubsub(tr *troupe) (command []string, address string, err error) {
	server, err := exec.LookPath("nats-server")
	if err != nil {
		server = "/usr/sbin/nats-server" // where Debian puts it, outside a user's PATH
	}
	if err := needProgram(server, "nats-server"); err != nil {
		return nil, "", err
	}
	if command, err = tr.compile(natsSource, "libnats-dev", "-lnats"); err != nil {
		return nil, "", err
	}
	const config = "listen: \"127.0.0.1:-1\"\nmax_payload: 32MB\nmax_pending: 1GB\nwrite_deadline: \"2m\"\nlog_file: \"/dev/stdout\"\n"
	address, err = tr.startDaemon(config, "Listening for client connections on ", server)
	return command, "nats://" + address, err
}
