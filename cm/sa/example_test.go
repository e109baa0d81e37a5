//go:build linux

package sa_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/verbs"
)

func ExampleClient_Paths() {
	// On a real subnet: sa.Open("mlx5_0", 1, sa.Config{})
	client, err := sa.NewClient(new(twoPorts), sa.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	query := sa.PathRecord{
		SGID:     netip.MustParseAddr("fe80::2:c903:0:1").As16(),
		DGID:     netip.MustParseAddr("fe80::2:c903:0:2").As16(),
		NumPaths: 6,
	}
	paths, err := client.Paths(context.Background(), query, sa.PathSGID|sa.PathDGID|sa.PathNumPaths)
	if err != nil {
		log.Fatal(err)
	}
	for _, p := range paths {
		fmt.Printf("LID %d to %d, SL %d, MTU %d, %d Mb/s\n", p.SLID, p.DLID, p.SL, p.MTU.Bytes(), p.Rate.Mbps())
	}
	// Output: LID 1 to 2, SL 0, MTU 4096, 100000 Mb/s
}

// twoPorts is a Transport whose administrator knows of one path.
type twoPorts struct{ request sa.Message }

func (*twoPorts) Administrator() (sa.Endpoint, error) { return sa.Endpoint{LID: 1}, nil }
func (*twoPorts) Close() error                        { return nil }

func (s *twoPorts) Send(_ sa.Endpoint, message []byte, _ time.Duration) error {
	return s.request.UnmarshalBinary(message)
}

func (s *twoPorts) Receive(context.Context) ([]byte, error) {
	path, err := sa.PathRecord{SLID: 1, DLID: 2, MTU: verbs.MTU4096, Rate: 16}.MarshalBinary()
	if err != nil {
		return nil, err
	}
	response := s.request
	response.Method, response.RecordSize, response.Data = sa.MethodGetTableResp, len(path), path
	return response.MarshalBinary()
}

func ExamplePathRecord_MarshalBinary() {
	wire, err := sa.PathRecord{DLID: 2, SLID: 1}.MarshalBinary()
	fmt.Printf("%d bytes, LIDs % x, %v\n", len(wire), wire[40:44], err)

	_, err = sa.PathRecord{SL: 16}.MarshalBinary()
	fmt.Println(err)
	// Output:
	// 64 bytes, LIDs 00 02 00 01, <nil>
	// sa: path record: SL is 16 and has 4 bits: value does not fit its field
}
