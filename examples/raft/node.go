package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/ringlane/ringlane/examples/internal/demo"
	"github.com/ringlane/ringlane/transport"
)

const rpcTimeout = 30 * time.Second

// streams implements [raft.StreamLayer].
type streams struct{ net.Listener }

func listen(address string) (streams, error) {
	l, err := transport.Listen("tcp", address) // was net.Listen
	return streams{l}, err
}

func (streams) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	dialer := transport.Dialer{Timeout: timeout} // was net.Dialer
	return dialer.DialContext(context.Background(), "tcp", string(address))
}

// runNode prints the node's address, reads the addresses of the whole cluster,
// and then answers one line for each command until its input ends.
func runNode(address string) error {
	layer, err := listen(address)
	if err != nil {
		return err
	}
	network := raft.NewNetworkTransport(layer, 3, rpcTimeout, io.Discard)
	defer network.Close()
	fmt.Println(layer.Addr())

	commands := bufio.NewScanner(os.Stdin)
	commands.Scan()
	var members raft.Configuration
	for member := range strings.FieldsSeq(commands.Text()) {
		members.Servers = append(members.Servers, raft.Server{ID: raft.ServerID(member), Address: raft.ServerAddress(member)})
	}
	config := raft.DefaultConfig()
	config.LocalID, config.LogOutput, config.LeaderLeaseTimeout = raft.ServerID(layer.Addr().String()), io.Discard, config.HeartbeatTimeout
	// Nothing is on disk, so an entry outlives its leader only by having crossed the network.
	store, log := raft.NewInmemStore(), new(ledger)
	node, err := raft.NewRaft(config, log, store, store, raft.NewInmemSnapshotStore(), network)
	if err != nil {
		return err
	}
	defer node.Shutdown()
	if err := node.BootstrapCluster(members).Error(); err != nil && err != raft.ErrCantBootstrap { // a leader may have called already
		return err
	}
	fmt.Println("ok")

	for commands.Scan() {
		switch verb, argument, _ := strings.Cut(commands.Text(), " "); verb {
		case "append":
			if err := node.Apply([]byte(argument), rpcTimeout).Error(); err != nil {
				fmt.Println(err)
			} else {
				fmt.Println("ok")
			}
		case "log":
			fmt.Println(summary(log.copy()))
		case "links":
			fmt.Println(demo.Links())
		default:
			fmt.Println(`say "append NUMBER TEXT", "log" or "links"`)
		}
	}
	return commands.Err()
}

func summary(entries []string) string {
	return fmt.Sprintf("%d entries, digest %.6x", len(entries), sha256.Sum256([]byte(strings.Join(entries, "\n"))))
}

// A ledger is the replicated state. Each entry begins with its number, so that
// one which is proposed again after an election is kept once.
type ledger struct {
	mu      sync.Mutex
	entries []string
}

func (l *ledger) copy() snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append(snapshot(nil), l.entries...)
}

func (l *ledger) Apply(record *raft.Log) any {
	l.mu.Lock()
	defer l.mu.Unlock()
	if entry := string(record.Data); strings.HasPrefix(entry, strconv.Itoa(len(l.entries))+" ") {
		l.entries = append(l.entries, entry)
	}
	return nil
}

func (l *ledger) Snapshot() (raft.FSMSnapshot, error) { return l.copy(), nil }

func (l *ledger) Restore(r io.ReadCloser) error {
	defer r.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	return json.NewDecoder(r).Decode(&l.entries)
}

type snapshot []string

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if err := json.NewEncoder(sink).Encode(s); err != nil {
		_ = sink.Cancel()
		return err
	}
	return sink.Close()
}

func (snapshot) Release() {}
