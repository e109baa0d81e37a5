// Command raft runs a hashicorp/raft cluster of three processes over Ringlane.
// It appends to the log, kills the leader, appends more, and checks that both
// survivors hold every entry.
//
//	go run ./raft
//
// Two lines, in node.go, differ from the same program on plain TCP.
package main

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/ringlane/ringlane/examples/internal/demo"
)

const (
	batch    = 25 // entries before the kill, and after it
	patience = 2 * time.Minute
)

func main() {
	node := flag.String("node", "", "run one node on this `host:port`, controlled through standard input")
	flag.Parse()
	var err error
	if *node != "" {
		err = runNode(*node)
	} else {
		err = runCluster()
	}
	if err != nil {
		log.Fatal(err)
	}
}

// A member is a handle on a node's process.
type member struct {
	address string
	ask     func(command string) (answer string, err error)
	kill    func()
}

func runCluster() error {
	var members []member
	for range 3 {
		m, err := spawn()
		if err != nil {
			return err
		}
		defer m.kill()
		members = append(members, m)
	}
	survivors, err := outliveLeader(members, os.Stdout)
	for _, m := range survivors {
		links, askErr := m.ask("links")
		fmt.Println(links)
		err = errors.Join(err, askErr)
	}
	return err
}

func spawn() (member, error) {
	self, err := os.Executable()
	if err != nil {
		return member{}, err
	}
	cmd := exec.Command(self, "-node", "127.0.0.1:0")
	cmd.Stderr = os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return member{}, err
	}
	answers := bufio.NewReader(out)
	read := func() (string, error) {
		line, err := answers.ReadString('\n')
		return strings.TrimSpace(line), err
	}
	address, err := read()
	return member{
		address: address,
		ask:     func(command string) (string, error) { fmt.Fprintln(in, command); return read() },
		kill:    func() { _, _ = cmd.Process.Kill(), cmd.Wait() }, // it may be dead already
	}, err
}

// outliveLeader forms a cluster, takes it through its leader's death, and returns the survivors.
func outliveLeader(members []member, out io.Writer) ([]member, error) {
	var addresses, entries []string
	for _, m := range members {
		addresses = append(addresses, m.address)
	}
	for _, m := range members {
		if _, err := m.ask(strings.Join(addresses, " ")); err != nil {
			return nil, err
		}
	}
	for _, kill := range []bool{true, false} {
		var leader int
		for range batch {
			entry := fmt.Sprintf("%d %x", len(entries), demo.Payload(40*len(entries)))
			var err error
			if leader, err = askUntil(members, "append "+entry, "ok"); err != nil {
				return nil, err
			}
			entries = append(entries, entry)
		}
		fmt.Fprintf(out, "%d nodes have committed %d entries\n", len(members), len(entries))
		if kill {
			members[leader].kill()
			members = slices.Concat(members[:leader], members[leader+1:])
			fmt.Fprintln(out, "killed the leader")
		}
	}
	for i := range members {
		if _, err := askUntil(members[i:i+1], "log", summary(entries)); err != nil {
			return nil, err
		}
		fmt.Fprintln(out, "a survivor holds", summary(entries))
	}
	return members, nil
}

// askUntil goes round the members until one gives the wanted answer, and returns its index.
func askUntil(members []member, command, want string) (int, error) {
	for deadline := time.Now().Add(patience); ; time.Sleep(50 * time.Millisecond) {
		for i, m := range members {
			switch answer, err := m.ask(command); {
			case err != nil || answer == want:
				return i, err
			case time.Now().After(deadline):
				return i, fmt.Errorf("%s still answers %q after %v, not %q", m.address, answer, patience, want)
			}
		}
	}
}
